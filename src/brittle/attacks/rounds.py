"""The rounds of the strong attack: what each one searches, and what it leaves to gain."""

from typing import NamedTuple


class Round(NamedTuple):
    steps: int  # of each gradient search
    targets: tuple[int, ...]  # the ranks of the classes that it aims at from random starts
    # The most waves of restarts from its best point, with a part of that drawn again.
    waves: int
    width: int  # of each such wave
    tile_targets: int  # the classes that it aims at through a model's tiles, if there are any
    queries: int  # of random search from its best point; four times as many follow if those gain
    # Later rounds might gain this share of the margin that is lost so far, plus this many times
    # the disagreement. Both fall from round to round, since each costs about three times the last.
    share: float
    factor: float
    # Around a smooth image: as much again as this round did, plus this share of the first estimate.
    smooth_share: float
    in_fp32: bool = True  # or else in the model's search precision


FIRST = Round(6, (), 0, 0, 0, 0, share=0.03, factor=1, smooth_share=1, in_fp32=False)
LATER = (
    Round(6, (0, 1, 2), 0, 0, 1, 0, share=0.1, factor=2, smooth_share=0.25, in_fp32=False),
    Round(12, (0, 1, 2), 2, 1, 2, 20, share=0.03, factor=4, smooth_share=0.1, in_fp32=False),
    Round(20, (0, 1, 2, 3, 0), 4, 2, 2, 60, share=0.005, factor=1, smooth_share=0.03),
    Round(30, (0, 1, 2, 3, 4, 5, 0, 1, 0), 5, 3, 3, 180, share=0, factor=0.15, smooth_share=0.005),
    Round(50, (0, 1, 2, 3, 4, 5, 6, 7, 8), 7, 4, 3, 500, share=0, factor=0.02, smooth_share=0),
)
# In L1 and L0, many short searches and more random search find more in fewer passes. These are the
# later rounds' steps, number of targets, waves and queries there.
SPARSE = ((12, 3, 0, 40), (12, 4, 0, 100), (14, 6, 1, 200), (16, 9, 2, 400), (20, 9, 2, 600))
