"""The elementwise torch operators that loops can compute, with torch's treatment of NaN."""

from collections.abc import Callable
from functools import partial
from typing import Any

from saddlebench.engines.loops.expressions import COMPARISONS, Expression, create_operation

_add, _subtract, _multiply, _divide, _select, _sqrt = (
    partial(create_operation, name) for name in ("fadd", "fsub", "fmul", "fdiv", "select", "sqrt")
)


def _scale_value(value: Any, factor: float) -> Any:
    if isinstance(value, int | float):
        return value * factor
    return value if factor == 1 else _multiply(value, factor)


def _clamp_value(value: Expression, min: Any = None, max: Any = None) -> Expression:
    value = value if min is None else create_operation("maximum", value, min)
    return value if max is None else create_operation("minimum", value, max)


def _compute_power(base: Expression, exponent: Any) -> Expression | None:
    """Covers the exponents for which torch does not call `pow` either."""
    square = _multiply(base, base)
    powers = {1: base, 2: square, 3: _multiply(square, base), 0.5: _sqrt(base)}
    if not isinstance(exponent, int | float) or abs(exponent) not in powers or exponent == -3:
        return None
    return powers[exponent] if exponent > 0 else _divide(1, powers[-exponent])


def _apply_slope(value: Expression, reference: Expression, slope: float, *_: object) -> Expression:
    return _select(create_operation("gt", reference, 0), value, _multiply(value, slope))


def _interpolate_values(start: Expression, end: Expression, weight: Expression) -> Expression:
    difference = _subtract(end, start)
    from_start = _add(start, _multiply(weight, difference))
    from_end = _subtract(end, _multiply(difference, _subtract(1, weight)))
    return _select(create_operation("lt", create_operation("fabs", weight), 0.5), from_start, from_end)


type Rule = Callable[..., Expression | None]
"""It takes the operator's arguments, and returns None to leave the call to torch."""

FLOAT_RULES: dict[str, Rule] = {
    "add": lambda a, b, alpha=1: _add(a, _scale_value(b, alpha)),
    "sub": lambda a, b, alpha=1: _subtract(a, _scale_value(b, alpha)),
    "rsub": lambda a, b, alpha=1: _subtract(b, _scale_value(a, alpha)),
    "mul": _multiply,
    "div": lambda a, b, rounding_mode=None: None if rounding_mode else _divide(a, b),
    "neg": partial(create_operation, "fneg"),
    "abs": partial(create_operation, "fabs"),
    "sqrt": _sqrt,
    "rsqrt": lambda a: _divide(1, _sqrt(a)),
    "reciprocal": partial(_divide, 1),
    "pow": lambda base, exponent: None if isinstance(base, int | float) else _compute_power(base, exponent),
    "maximum": partial(create_operation, "maximum"),
    "minimum": partial(create_operation, "minimum"),
    "clamp": _clamp_value,
    "clamp_min": _clamp_value,
    "clamp_max": lambda a, max: _clamp_value(a, max=max),
    "relu": lambda a: _clamp_value(a, 0),
    "leaky_relu": lambda a, negative_slope=0.01: _apply_slope(a, a, negative_slope),
    "leaky_relu_backward": _apply_slope,
    "threshold_backward": lambda gradient, a, threshold: _select(create_operation("le", a, threshold), 0, gradient),
    "tanh_backward": lambda gradient, output: _multiply(gradient, _subtract(1, _multiply(output, output))),
    "lerp": lambda start, end, weight: (
        None if isinstance(weight, int | float) else _interpolate_values(start, end, weight)
    ),
    "where": _select,
    "masked_fill": lambda a, mask, value: _select(mask, value, a),
    **{name: partial(create_operation, name) for name in COMPARISONS},
}
"""Their tensor arguments have been cast to one floating-point dtype, except for those in `CONDITION_INDICES`."""

CONDITION_INDICES = {"where": 0, "masked_fill": 1}
