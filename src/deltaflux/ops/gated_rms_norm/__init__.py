"""The gated RMS normalisation that comes after a recurrence."""
