"""The measurements behind docs/performance.md. The scripts in bench/ start them."""
