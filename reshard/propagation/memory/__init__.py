"""What a schedule holds on one device, and when."""
