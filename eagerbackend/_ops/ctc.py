"""The recurrence of CTC: a kernel for each time step, with a thread for each state."""

import math

from eagerbackend._ir.value import Value, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.indexing import take_along
from eagerbackend._ops.rule import Call, gpu_rule


@gpu_rule("ctc_steps")
def _ctc_steps(call: Call, paths: Value, emissions: Value, may_skip: Value) -> Value:
    result, state = call.result(0, emissions.shape), call.coordinate(paths.shape, 1)
    for time in range(emissions.shape[0]):
        next_door = where(state > 0, take_along(call, paths, 1, state - 1), -math.inf)
        skipping = where(may_skip, take_along(call, paths, 1, state - 2), -math.inf)
        top = f.maximum(f.maximum(paths, next_door), skipping)
        top = where(top.eq(-math.inf), 0, top)
        total = f.exp(paths - top) + f.exp(next_door - top) + f.exp(skipping - top)
        paths, emitted = (x.narrow(0, time, 1).squeeze([0]) for x in (result, emissions))
        call.write(paths, f.log(total) + top + emitted)
    return result
