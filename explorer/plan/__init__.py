"""`Plan` and the other records that solving gives."""
