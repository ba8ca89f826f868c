"""The private parts of the megatron-core and dolomite drop-ins, which share one order."""
