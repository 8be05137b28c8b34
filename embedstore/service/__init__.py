"""The HTTP service, live streams and the web page. Runs are injected as a `RunRepository`."""
