"""Tool calls: the formats in which models write them, and forcing them by grammar."""
