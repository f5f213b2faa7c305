# /// script
# dependencies = ["crewai==1.15.44"]
# ///
"""A CrewAI crew of one. It brings version 2 of OpenAI's SDK, on the older httpx."""

from crewai import Agent, Crew, Task
from crewai.tools import tool
from sales_report import TASK, read_page

import runcap

runcap.install(usd=1)

analyst = Agent(
    role="Analyst",
    goal="Explain the sales",
    backstory="Reads every page.",
    llm="openai/gpt-6.1-sol",
    tools=[tool(read_page)],
    max_iter=10_000,
)
task = Task(description=TASK, expected_output="A summary", agent=analyst)
print(Crew(agents=[analyst], tasks=[task]).kickoff())
