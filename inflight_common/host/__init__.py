"""This machine: its GPUs, disks, ports and memory."""
