"""Host code that every operation shares."""
