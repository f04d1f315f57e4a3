"""What patches or imitates torch."""
