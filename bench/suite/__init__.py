"""Many small training runs, each by gradwire and densely, to judge gradwire's defaults."""
