"""RDMA: verbs queue pairs, which write windows straight into registered memory."""
