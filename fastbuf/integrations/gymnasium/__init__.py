"""Recording of Gymnasium envs. Use it through `fastbuf.record`."""
