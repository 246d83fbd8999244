"""What a report shows (`model`), as one HTML page (`html`) or as a trace for Perfetto (`perfetto`)."""
