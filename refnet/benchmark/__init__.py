"""What `refnet bench` and `refnet profile` run. None of it is public."""
