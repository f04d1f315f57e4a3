def explain(op, dtype, device, trial, actual, expected):
    return None
