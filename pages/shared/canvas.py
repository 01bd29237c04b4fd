"""A drawing canvas for mouse, pen or touch input."""

import base64

import streamlit as st

_HTML = '<canvas width="224" height="224" role="img"></canvas><button type="button"></button>'
_CSS = """
canvas { display: block; width: 100%; max-width: 224px; background: white; touch-action: none;
  cursor: crosshair; border: 1px solid var(--st-border-color); border-radius: 8px; }
button { margin-top: .4rem; padding: .3rem .9rem; font: inherit; color: inherit; background: none;
  cursor: pointer; border: 1px solid var(--st-border-color); border-radius: 8px; }
"""
_JS = """
export default ({ data, parentElement, setStateValue }) => {
  const canvas = parentElement.querySelector("canvas");
  const button = parentElement.querySelector("button");
  const context = canvas.getContext("2d");
  Object.assign(context, { lineWidth: 16, lineCap: "round", lineJoin: "round" });
  const getPoint = (event) =>
    [event.offsetX, event.offsetY].map((value) => value * canvas.width / canvas.clientWidth);
  canvas.ariaLabel = data.label;
  button.textContent = data.clearLabel;
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    context.beginPath();
    context.moveTo(...getPoint(event));
    canvas.onpointermove(event);
  };
  canvas.onpointermove = (event) => {
    if (!canvas.hasPointerCapture(event.pointerId)) return;
    context.lineTo(...getPoint(event));
    context.stroke();
  };
  canvas.onlostpointercapture = () => setStateValue("image", canvas.toDataURL());
  button.onclick = () => {
    context.clearRect(0, 0, canvas.width, canvas.height);
    setStateValue("image", null);
  };
};
"""


def render_canvas(label: str, clear_label: str) -> bytes | None:
    """The drawing as a PNG, or None if the canvas is empty."""
    component = st.components.v2.component("canvas", html=_HTML, css=_CSS, js=_JS)
    state = component(
        key="canvas", data={"label": label, "clearLabel": clear_label}, on_image_change=lambda: None
    )
    return base64.b64decode(state["image"].partition(",")[2]) if state.get("image") else None
