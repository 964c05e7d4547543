"""How the client tests, the chaos and soak runs and the benchmarks start brokers."""
