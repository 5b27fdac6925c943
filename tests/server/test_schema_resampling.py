"""The server never returns a value that violates the request's schema."""

import json

DIGIT = {"type": "integer", "minimum": 1, "maximum": 4}


def test_a_reply_is_resampled_and_a_stream_ends_with_an_error(server):
    def post_completion(schema, **fields):
        body = {"prompt": "a", "seed": 0, "temperature": 2, "json_schema": schema} | fields
        return server.http.post("/v1/completions", json=body)

    first = int(post_completion(DIGIT).json()["choices"][0]["text"])
    schema = DIGIT | {"not": {"const": first}}
    assert int(post_completion(schema).json()["choices"][0]["text"]) in {1, 2, 3, 4} - {first}
    last_event = post_completion(schema, stream=True).text.rpartition("data: ")[2]
    assert "violates the schema" in json.loads(last_event)["error"]["message"]
    response = post_completion({"const": [1, 1], "uniqueItems": True})
    assert response.status_code == 400
    assert "attempts failed" in response.json()["error"]["message"]
