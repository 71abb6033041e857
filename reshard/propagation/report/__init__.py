"""What `explain` says of a partitioned function."""
