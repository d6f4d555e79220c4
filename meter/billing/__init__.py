"""From traffic to an invoice: keys, customers, budgets, statements, exports and reconciliation."""
