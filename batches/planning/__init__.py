"""Which rows train where and when: splits, the data plan, its assignment to ranks, and receipts."""
