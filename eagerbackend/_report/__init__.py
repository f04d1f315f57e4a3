"""Where a program's time went, and which of its lines held the backend back."""
