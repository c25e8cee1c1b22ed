"""Timing the hardware at hand. It needs only torch; hardware/ fits the model to the times."""
