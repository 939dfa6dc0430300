import json

ADD = {
    "type": "function",
    "name": "add",
    "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}},
    "strict": False,
}


def write_rows(path, *rows):
    request = {"input": [{"role": "user", "content": "tally"}], "tools": [ADD]}
    path.write_text("".join(json.dumps({"responses_create_params": request, **row}) + "\n" for row in rows))
    return str(path)
