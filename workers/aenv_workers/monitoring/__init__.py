"""What operators watch: a node's Prometheus metrics, and Flower."""
