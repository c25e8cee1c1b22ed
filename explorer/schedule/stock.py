"""The schedule that FSDP2 and DDP run."""

import math

from explorer.schedule.arrange import arrange
from explorer.schedule.draft import Draft
from explorer.schedule.program import Program


def stock_program(draft: Draft) -> Program:
    return arrange(draft, math.inf)
