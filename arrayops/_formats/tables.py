"""The levels of the formats whose codes are not plain integers."""

E2M1 = tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))

E4M3 = tuple(
    sign * (n % 8 + 8 * (n >= 8)) * 2.0 ** (max(n // 8, 1) - 10) for sign in (1, -1) for n in range(128)
)
"""The codes that FP8 keeps for NaN read as 480 here. Nothing writes them, and files with them are refused."""
E4M3_MAX = 448.0

NF4 = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)

NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
