// Moving a 3D panel's camera without taking the page's own scrolling.
// plotly keeps the mouse's drag. It gets no wheel and no touch: it would take every one.

const RADIANS_A_PIXEL = 0.008;
const STEEPEST = 1.5;
const NEAREST = 0.3;
const FARTHEST = 6;
const TAP_SLACK_PIXELS = 8;

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const apart = (one, other) => Math.hypot(one.clientX - other.clientX, one.clientY - other.clientY);

function orbit(plot, { turn = 0, tilt = 0, zoom = 1 }) {
  const { eye, center } = plot.layout.scene.camera;
  const [x, y, z] = [..."xyz"].map((axis) => eye[axis] - center[axis]);
  const distance = clamp(Math.hypot(x, y, z) / zoom, NEAREST, FARTHEST);
  const around = Math.atan2(y, x) + turn;
  const above = clamp(Math.atan2(z, Math.hypot(x, y)) + tilt, -STEEPEST, STEEPEST);
  Plotly.relayout(plot, {
    "scene.camera.eye": {
      x: center.x + distance * Math.cos(above) * Math.cos(around),
      y: center.y + distance * Math.cos(above) * Math.sin(around),
      z: center.z + distance * Math.sin(above),
    },
  });
}

function steer(plot) {
  for (const type of ["touchstart", "touchmove", "touchend", "wheel"]) {
    plot.addEventListener(type, (event) => event.stopPropagation(), { capture: true, passive: true });
  }
  // A pinch on a trackpad comes as a wheel with Ctrl.
  function zoomByWheel(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    orbit(plot, { zoom: Math.exp(-clamp(event.deltaY, -25, 25) / 125) });
  }
  plot.addEventListener("wheel", zoomByWheel, { capture: true, passive: false });

  // By touch-action, a swipe that starts upward or downward is the page's, and is cancelled here.
  const fingers = new Map();
  plot.addEventListener("pointerdown", (event) => event.pointerType !== "mouse" && fingers.set(event.pointerId, event));
  for (const type of ["pointerup", "pointercancel"]) {
    plot.addEventListener(type, (event) => fingers.delete(event.pointerId));
  }
  plot.addEventListener("pointermove", (now) => {
    const before = fingers.get(now.pointerId);
    if (!before) return;
    const other = [...fingers.values()].find((finger) => finger !== before);
    const [right, down] = [now.clientX - before.clientX, now.clientY - before.clientY];
    const justDown = before.type === "pointerdown";
    if (!other && justDown && Math.abs(right) <= Math.max(Math.abs(down), TAP_SLACK_PIXELS)) return;
    fingers.set(now.pointerId, now);
    if (other) orbit(plot, { zoom: apart(now, other) / apart(before, other) || 1 });
    else orbit(plot, { turn: -right * RADIANS_A_PIXEL, tilt: down * RADIANS_A_PIXEL });
  });
}
