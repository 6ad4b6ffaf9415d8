"""Contact sheets and dataset summaries."""
