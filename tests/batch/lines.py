"""Lines of a batch's input, and what matters in those of its output."""


def completion(custom_id, prompt="Rivers:", **fields):
    body = {"prompt": prompt, "max_tokens": 4, "ignore_eos": True, **fields}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}


def status(result):
    return result["response"] and result["response"]["status_code"]


def texts(results):
    return [(r["custom_id"], r["response"]["body"]["choices"][0]["text"]) for r in results]
