import torch


def build_model():
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4))
    for index, parameter in enumerate(model.parameters()):
        parameter.data = (torch.arange(parameter.numel()) * (index + 3) % 17 - 8).view_as(parameter) / 16
    return model
