// Draws the report's charts. Names from the model only ever reach `textContent` and canvases.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const tip = document.getElementById("tip");
const MARGIN = { left: 66, right: 8, top: 8, bottom: 20 };
const MOST_LISTED = 5;
const UNITS = ["B", "KiB", "MiB", "GiB"];

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

function bytes(count) {
  const power = count < 2 ** 10 ? 0 : count < 2 ** 20 ? 1 : count < 1e5 * 2 ** 20 ? 2 : 3;
  const amount = count / 1024 ** power;
  const maximumFractionDigits = amount < 100 ? 1 : 0;
  return `${amount.toLocaleString("en", { maximumFractionDigits })} ${UNITS[power]}`;
}

function listed(lines) {
  const more = lines.length - MOST_LISTED;
  return more > 0 ? [...lines.slice(0, MOST_LISTED), `  and ${more} more`] : lines;
}

function showTip(lines, x, y) {
  tip.hidden = !lines;
  if (!lines) return;
  tip.textContent = lines.join("\n");
  tip.style.left = "0";
  tip.style.left = `${Math.max(0, Math.min(x + 14, innerWidth - tip.offsetWidth - 20))}px`;
  const below = y + 16 + tip.offsetHeight < innerHeight;
  tip.style.top = `${below ? y + 16 : y - tip.offsetHeight - 10}px`;
}

// Steps across and bytes up. `source` has steps(), top(), paint(chart) and describe(step, bytes).
class Chart {
  constructor(canvas, source) {
    Object.assign(this, { canvas, source, pen: canvas.getContext("2d"), dragFrom: null });
    canvas.addEventListener("pointerdown", (event) => {
      this.dragFrom = event.offsetX;
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", (event) => this.move(event));
    canvas.addEventListener("pointerup", (event) => this.zoom(event.offsetX));
    canvas.addEventListener("pointercancel", () => this.zoom(this.dragFrom));
    canvas.addEventListener("pointerleave", () => showTip(null));
    canvas.addEventListener("dblclick", () => this.reset());
    new ResizeObserver(() => this.draw()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw());
    this.reset();
  }

  reset() {
    [this.first, this.end] = [0, Math.max(1, this.source.steps())];
    this.draw();
  }

  x(step) {
    return MARGIN.left + ((step - this.first) / (this.end - this.first)) * this.width;
  }

  y(count) {
    return MARGIN.top + this.height * (1 - count / this.top);
  }

  stepAt(x) {
    const step = this.first + ((x - MARGIN.left) / this.width) * (this.end - this.first);
    return Math.max(this.first, Math.min(this.end - 1, Math.floor(step)));
  }

  // A box that never vanishes, however far the view is zoomed out.
  box(firstStep, endStep, low, high) {
    const [x, y] = [this.x(firstStep), this.y(high)];
    return [x, y, Math.max(1, this.x(endStep) - x), Math.max(0.5, this.y(low) - y)];
  }

  move(event) {
    if (this.dragFrom !== null) {
      this.draw();
      this.pen.fillStyle = "#8884";
      this.pen.fillRect(this.dragFrom, MARGIN.top, event.offsetX - this.dragFrom, this.height);
    }
    const count = this.top * (1 - (event.offsetY - MARGIN.top) / this.height);
    const isInside = event.offsetX >= MARGIN.left && this.source.steps() > 0;
    const lines = isInside && this.source.describe(this.stepAt(event.offsetX), count, this);
    showTip(lines, event.clientX, event.clientY);
  }

  zoom(x) {
    if (this.dragFrom !== null && Math.abs(x - this.dragFrom) > 5) {
      const steps = [this.stepAt(x), this.stepAt(this.dragFrom)];
      [this.first, this.end] = [Math.min(...steps), Math.max(...steps) + 1];
    }
    this.dragFrom = null;
    this.draw();
  }

  draw() {
    const { canvas, pen } = this;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    this.width = Math.max(1, canvas.clientWidth - MARGIN.left - MARGIN.right);
    this.height = canvas.clientHeight - MARGIN.top - MARGIN.bottom;
    this.top = Math.max(1, this.source.top());
    this.drawAxes();
    pen.save();
    pen.beginPath();
    pen.rect(MARGIN.left, 0, this.width, MARGIN.top + this.height);
    pen.clip();
    this.source.paint(this);
    pen.restore();
    canvas.dataset.view = `${this.first}-${this.end}`;
  }

  drawAxes() {
    const { pen } = this;
    const [rule, faint] = [colour("rule"), colour("faint")];
    Object.assign(pen, { font: "11px system-ui", textAlign: "right", textBaseline: "middle" });
    const spacing = 2 ** Math.max(0, Math.ceil(Math.log2(this.top / 6)));
    for (let count = 0; count <= this.top; count += spacing) {
      pen.fillStyle = rule;
      pen.fillRect(MARGIN.left, this.y(count), this.width, 1);
      pen.fillStyle = faint;
      pen.fillText(bytes(count), MARGIN.left - 6, this.y(count));
    }
    const baseline = MARGIN.top + this.height + 12;
    pen.fillText(`step ${this.end.toLocaleString("en")}`, MARGIN.left + this.width, baseline);
    pen.textAlign = "left";
    pen.fillText(`step ${(this.first + 1).toLocaleString("en")}`, MARGIN.left, baseline);
  }
}

function profileSource(profile, sharedTop) {
  const total = (step) => profile.alive[step] + profile.scratch[step];
  return {
    steps: () => profile.nodes.length,
    top: () => sharedTop() ?? profile.top,
    // One column for each pixel, showing its fullest step, so that no spike is lost.
    paint(chart) {
      const stride = Math.max(1, Math.floor((chart.end - chart.first) / chart.width));
      const colours = [colour("scratch_bytes"), colour("activation_bytes")];
      for (let first = chart.first; first < Math.min(chart.end, profile.nodes.length); first += stride) {
        const step = this.fullest(first, Math.min(first + stride, chart.end));
        const column = (fill, low, high) => {
          const [x, y, width, height] = chart.box(first, first + stride, low, high);
          chart.pen.fillStyle = fill;
          chart.pen.fillRect(Math.floor(x), y, Math.ceil(x + width) - Math.floor(x), height);
        };
        if (profile.scratch[step]) column(colours[0], 0, total(step));
        column(colours[1], 0, profile.alive[step]);
      }
    },
    fullest(first, end) {
      let best = first;
      for (let step = first; step < end; step++) if (total(step) > total(best)) best = step;
      return best;
    },
    describe(pointed, _, chart) {
      const reach = Math.floor((chart.end - chart.first) / chart.width);
      const step = this.fullest(Math.max(chart.first, pointed - reach), Math.min(chart.end, pointed + reach + 1));
      const alive = profile.tensors.filter(([first, last]) => first <= step && step <= last);
      const scratch = profile.scratch[step] ? ` + ${bytes(profile.scratch[step])} of scratch` : "";
      return [
        profile.nodes[step],
        `step ${step + 1}: ${bytes(profile.alive[step])} alive${scratch}`,
        ...listed(alive.map(([, , size, name]) => `  ${bytes(size)}  ${name}`)),
      ];
    },
  };
}

function arenaSource(scope, query) {
  const FILLS = { buffer: "activation_bytes", chain: "chain", scratch: "scratch_bytes", body: "loading_bytes" };
  const matches = (block) => block.values.some(([, name]) => name.toLowerCase().includes(query()));
  return {
    steps: () => scope().nodes.length,
    top: () => scope().arena_bytes,
    paint(chart) {
      const { pen } = chart;
      const fills = Object.fromEntries(Object.entries(FILLS).map(([kind, name]) => [kind, colour(name)]));
      const paper = colour("paper");
      for (const block of scope().blocks) {
        if (block.last < chart.first || block.first >= chart.end) continue;
        const box = chart.box(block.first, block.last + 1, block.offset, block.offset + block.size);
        pen.globalAlpha = matches(block) ? 1 : 0.15;
        pen.fillStyle = fills[block.kind];
        pen.fillRect(...box);
        if (box[2] < 4 || box[3] < 3) continue;
        pen.strokeStyle = paper;
        pen.strokeRect(...box);
        pen.fillStyle = "#0007";
        for (const [step, , how] of block.values) {
          if (how === "overwrite") pen.fillRect(chart.x(step), box[1], 1, box[3]);
        }
      }
      pen.globalAlpha = 1;
    },
    describe(step, count, chart) {
      const reach = (chart.end - chart.first) / chart.width;
      const near = scope().blocks.filter(
        (b) => b.first - reach < step + 1 && step < b.last + 1 + reach && b.offset <= count && count < b.offset + b.size,
      );
      const block = near.find((b) => b.first <= step && step <= b.last) ?? near[0];
      if (!block) return [scope().nodes[step], `step ${step + 1}`];
      const WORDS = { overwrite: "overwritten by ", view: "viewed as " };
      return [
        `${bytes(block.size)} at offset ${bytes(block.offset)}, steps ${block.first + 1} to ${block.last + 1}`,
        ...listed(block.values.map(([, name, how]) => `  ${WORDS[how] ?? ""}${name}`)),
        `step ${step + 1}: ${scope().nodes[step]}`,
      ];
    },
  };
}

const sameScale = document.getElementById("same-scale");
const sharedTop = () => (sameScale?.checked ? Math.max(...data.profiles.map((p) => p.top)) : null);
const charts = data.profiles.map(
  (profile, index) => new Chart(document.getElementById(`profile-${index}`), profileSource(profile, sharedTop)),
);
sameScale?.addEventListener("change", () => charts.forEach((chart) => chart.draw()));

if (data.scopes.length) {
  const [choice, search] = ["scope", "search"].map((id) => document.getElementById(id));
  const source = arenaSource(() => data.scopes[choice.selectedIndex], () => search.value.toLowerCase());
  const arena = new Chart(document.getElementById("arena"), source);
  choice.addEventListener("change", () => arena.reset());
  search.addEventListener("input", () => arena.draw());
}
