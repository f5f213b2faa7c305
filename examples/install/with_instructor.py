# /// script
# dependencies = ["instructor[anthropic]==1.18.0"]
# ///
"""instructor, asking which page to read next until the model names none."""

import instructor
import pydantic
from sales_report import TASK, read_page

import runcap

runcap.install(usd=1)


class NextPage(pydantic.BaseModel):
    page: int | None


client = instructor.from_provider("anthropic/claude-opus-5-5")
messages = [{"role": "user", "content": TASK}]
while page := client.create(response_model=NextPage, messages=messages).page:
    messages.append({"role": "assistant", "content": f"Show me page {page}."})
    messages.append({"role": "user", "content": read_page(page)})
