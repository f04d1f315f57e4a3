"""Math functions written from basic arithmetic, for scalars and vectors, on every target.

IREE's own expansions lose all accuracy for large angles, cancel in `pow`, and do not exist for
float64 on most targets.
"""

import functools
from collections.abc import Callable

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.mathlib import (
    bessel,
    discrete,
    exponential,
    gamma,
    halves,
    polynomials,
    special,
    trigonometric,
)
from eagerbackend._core.threefry import threefry

ROUTINES: dict[str, Callable[..., Reg]] = {
    "math.exp": exponential.exp,
    "math.exp2": exponential.exp2,
    "math.expm1": exponential.expm1,
    "math.log": exponential.log,
    "math.log1p": exponential.log1p,
    "math.log2": exponential.log2,
    "math.log10": exponential.log10,
    "math.powf": exponential.power,
    "math.tanh": special.tanh,
    "math.erf": special.erf,
    "math.erfc": special.erfc,
    "math.sin": trigonometric.sin,
    "math.cos": trigonometric.cos,
    "math.tan": trigonometric.tan,
    "math.atan": trigonometric.atan,
    "math.roundeven": discrete.round_to_even,
    "arith.remf": discrete.fmod,
    "gcd": discrete.gcd,
    "integer_pow": discrete.integer_power,
    "widen_f16": halves.widen_f16,
    "widen_bf16": halves.widen_bf16,
    "round_to_f16": halves.round_to_f16,
    "round_to_bf16": halves.round_to_bf16,
    "threefry_0": lambda *words: threefry(*words)[0],
    "threefry_1": lambda *words: threefry(*words)[1],
    "central_sin_pi": trigonometric.central_sin_pi,
    "erfcx": special.erfcx,
    "erfinv": special.erfinv,
    "lgamma": gamma.lgamma,
    "digamma": gamma.digamma,
    "trigamma": gamma.trigamma,
    "zeta": gamma.zeta,
}
for _order in (0, 1):
    ROUTINES[f"i{_order}e"] = functools.partial(bessel.scaled_i, _order)
    ROUTINES[f"k{_order}e"] = functools.partial(bessel.k, _order, scaled=True)
    ROUTINES[f"k{_order}"] = functools.partial(bessel.k, _order, scaled=False)
    ROUTINES[f"j{_order}"] = functools.partial(bessel.j, _order)
    ROUTINES[f"y{_order}"] = functools.partial(bessel.y, _order)
for _name, _recurrence in polynomials.RECURRENCES.items():
    ROUTINES[f"recur_{_name}"] = functools.partial(polynomials.recur, _recurrence)
