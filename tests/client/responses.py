"""Fragments of TGI responses."""

import json

TOKEN = {"id": 5, "text": "a", "logprob": -0.5, "special": False}
DETAILS = {"finish_reason": "length", "generated_tokens": 1, "seed": None}
TOKEN_EVENT = {"token": TOKEN, "generated_text": None, "details": None}
FINAL_EVENT = {"token": TOKEN, "generated_text": "aa", "details": DETAILS | {"input_length": 7}}


def format_events(*events):
    return "".join(f"data:{json.dumps(event)}\r\n\r\n" for event in events)
