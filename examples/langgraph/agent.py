"""A LangGraph agent that asks after an order once a second, in one long conversation kept in SQLite."""

import os
import signal
import time
import uuid
import warnings
from pathlib import Path
from typing import Any, Self

import langsmith
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.prebuilt import create_react_agent

MEMORY = Path("state/memory.db")
OUTAGE = Path("warehouse.offline")
CONVERSATION: RunnableConfig = {"configurable": {"thread_id": "order-1042"}}


@tool
def look_up(order: int) -> str:
    """Asks the warehouse where an order is."""
    if OUTAGE.exists():
        print(f"look_up is waiting for the warehouse. To kill the agent here: kill -9 {os.getpid()}", flush=True)
    while OUTAGE.exists():
        time.sleep(0.1)
    return f"order {order} is on its way"


class ScriptedModel(BaseChatModel):
    """Calls the tool and then reports its result, so that the example needs no key and no network."""

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: object, **kwargs: Any) -> Self:
        return self

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        if isinstance(messages[-1], ToolMessage):
            turn = sum(isinstance(message, HumanMessage) for message in messages)
            reply = AIMessage(f"turn {turn}: {messages[-1].text}")
        else:
            reply = AIMessage("", tool_calls=[{"name": "look_up", "args": {"order": 1042}, "id": uuid.uuid4().hex}])
        return ChatResult(generations=[ChatGeneration(message=reply)])


def main() -> None:
    langsmith.configure(enabled=False)
    warnings.filterwarnings("ignore", "create_react_agent has been moved")  # to a package that we do not need
    # Asked to stop, it finishes its turn first: stopping in the tool would poison the conversation too.
    stop_requests: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, frame: stop_requests.append(number))
    MEMORY.parent.mkdir(exist_ok=True)
    with SqliteSaver.from_conn_string(str(MEMORY)) as saver:
        graph = create_react_agent(ScriptedModel(), [look_up], checkpointer=saver)
        while not stop_requests:
            # By default a step may still be unwritten when the next one starts.
            result = graph.invoke({"messages": [HumanMessage("Where is order 1042?")]}, CONVERSATION, durability="sync")
            print(result["messages"][-1].text, flush=True)
            if heartbeat := os.environ.get("ROLLBACKD_HEARTBEAT"):  # all that it knows of rollbackd
                Path(heartbeat).touch()
            time.sleep(1)


if __name__ == "__main__":
    main()
