# /// script
# dependencies = ["dspy==3.5.1"]
# ///
"""DSPy opens its own sockets, which install cannot see. Run: runcap exec --usd 1 -- python with_dspy.py"""

import itertools

import dspy
from sales_report import read_page

model = dspy.LM("openai/gpt-6.1-sol", max_tokens=1024, cache=False)
for page in itertools.count(1):
    print(model(f"Summarise this page:\n{read_page(page)}"))
