"""The files that run in a browser: the dashboard, and the styles and charts that the HTML report inlines."""
