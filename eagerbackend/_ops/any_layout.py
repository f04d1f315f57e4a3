"""The ops between convolutions whose rules may be lowered again, for images in another order.

Such a rule gives its results any strides, and its values do not follow from where elements lie.
"""

import re

from eagerbackend._ops.rule import Rule

_NAMES = re.compile(
    r".*(convolution|pool|upsample|_pad|_norm(?!_interface)|softmax|shuffle|prelu|_loss).*"
    r"|cat|stack|clone|copy|_to_copy|flip|roll|glu(_backward)?|slice_backward|select_backward"
    r"|sum|mean|var|std|var_mean|std_mean|amax|amin|max|min|argmax|argmin"
)


def takes_any_layout(name: str, rule: Rule) -> bool:
    return rule.pointwise or bool(_NAMES.fullmatch(name))
