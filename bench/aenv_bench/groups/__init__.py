"""The measures, in groups that share their guests. Each yields its rows."""
