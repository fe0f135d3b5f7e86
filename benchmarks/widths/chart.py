"""One panel for each workload: every engine's speed against its perplexity, at each width."""

from matplotlib.figure import Figure

COLOURS = {"Shardline": "#4c78a8", "llama.cpp": "#f58518", "OpenVINO": "#54a24b"}


def draw(widths, title, path):
    figure = Figure(figsize=(12, 3.4), dpi=110, layout="constrained")
    figure.suptitle(f"{title}: tokens a second against perplexity, at 16, 8 and 4 bits")
    workloads = widths[0]["speeds"]
    for axes, workload in zip(figure.subplots(1, len(workloads)), workloads, strict=True):
        for name in workloads[workload]:
            points = [(each["perplexity"][name], each["speeds"][workload][name]) for each in widths]
            axes.plot(*zip(*points, strict=True), "o:", color=COLOURS[name], label=name)
            for each, point in zip(widths, points, strict=True):
                axes.annotate(each["bits"], point, (5, 2), textcoords="offset points", fontsize=7)
        axes.set(title=workload, xlabel="perplexity", ylim=0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False, loc="lower right")
    figure.savefig(path)
