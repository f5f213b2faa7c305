# /// script
# dependencies = ["langgraph==1.3.6", "langchain-anthropic==1.9.3"]
# ///
"""A LangGraph graph of a model and its tools."""

from langchain_anthropic import ChatAnthropic
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from sales_report import TASK, read_page

import runcap

runcap.install(usd=1)

model = ChatAnthropic(model="claude-opus-5-5", max_tokens=1024).bind_tools([read_page])
graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
graph.add_node("tools", ToolNode([read_page]))
graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
print(graph.compile().invoke({"messages": TASK}, {"recursion_limit": 10_000})["messages"][-1].text)
