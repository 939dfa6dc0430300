"""The one environment interface, and an adapter to it for each framework. This code runs in workers."""
