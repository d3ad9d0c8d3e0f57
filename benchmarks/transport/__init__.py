"""The transport of open runs, in network namespaces: `make benchmark-transport`. Needs iproute2 and nftables."""
