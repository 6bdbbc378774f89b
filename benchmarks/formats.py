"""The formats that are timed, and the main one that each of the others is held to."""

import arrayops as ao

# What checkpoints hold: the bits, the group, and what there is beside the scales.
CHECKPOINTS = {
    "gptq4": (4, 128, ()),
    "awq4": (4, 128, ("zeros",)),
    "act-order4": (4, 128, ("zeros", "permutation")),
    "gptq2": (2, 32, ("zeros",)),
    "gptq3": (3, 64, ("zeros",)),
    "gptq8": (8, 128, ()),
    "mlx4": (4, 64, ("offsets",)),
    "mlx6": (6, 64, ("offsets",)),
}
NAMES = (*ao.formats(), *CHECKPOINTS)

# By the width of the codes, and then by whether there are offsets or a second level of scales.
NEAREST = {
    "iq4_nl": "q4_0",
    "mxfp4": "q4_0",
    "q4_1": "q4_k",
    "iq4_xs": "q4_k",
    "q2_k": "q4_k",
    "q3_k": "q4_k",
    "q5_0": "q6_k",
    "q5_1": "q6_k",
    "q5_k": "q6_k",
    "mlx6": "q6_k",
    **dict.fromkeys(("nf4", "tq1_0", "tq2_0", "gptq4"), "q4_0"),
    **dict.fromkeys(("nvfp4", "awq4", "act-order4", "gptq2", "gptq3", "mlx4"), "q4_k"),
    **dict.fromkeys(("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"), "q4_k"),
    **dict.fromkeys(("int8", "fp8", "gptq8"), "q8_0"),
}
SLOWEST = 1.25  # Times as long as that one.
