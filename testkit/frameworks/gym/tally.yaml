tally:
  resources_servers:
    tally:
      entrypoint: app.py
      domain: agent
tally_agent:
  responses_api_agents:
    simple_agent:
      entrypoint: app.py
      max_steps: 4
      resources_server: {type: resources_servers, name: tally}
      model_server: {type: responses_api_models, name: policy_model}
