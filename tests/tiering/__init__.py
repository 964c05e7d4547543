"""ci/tiering, and the S3 server and proxy that ci/chaos and bench/tiering share with it."""
