"""Redistributing tensors between ranks."""
