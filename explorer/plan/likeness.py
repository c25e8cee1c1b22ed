"""Which published runs are like a plan."""


def traits_of(plan):
    return ()
