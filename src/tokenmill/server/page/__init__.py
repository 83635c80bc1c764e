"""The page at `/`: a chat box beside the live engine."""
