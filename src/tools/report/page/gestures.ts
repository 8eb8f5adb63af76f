// What the mouse and a finger do on the chart.
import type uPlot from "uplot";

/** Positions and distances are in events. */
export interface Viewport {
  readonly from: number;
  readonly to: number;
  show(from: number, to: number): void;
  zoom(factor: number, around: number): void;
  pan(events: number): void;
  /** `reach` is how far the pointer may have missed what was meant. */
  pick(position: number, reach: number): void;
  hover(position: number | undefined, reach: number): void;
}

/** In pixels. A pointer that moves further than this while it is down is dragging. */
const REACH = { mouse: 5, finger: 14 };
/** The wheel zooms by a factor of e over this many pixels. */
const WHEEL_PIXELS = 300;

export function addGestures(plot: uPlot, viewport: Viewport): void {
  const { over } = plot;
  const events = (pixels: number) => pixels * (viewport.to - viewport.from) / over.clientWidth;
  const positionOf = ({ clientX }: MouseEvent) => viewport.from + events(clientX - over.getBoundingClientRect().left);
  const reachOf = ({ pointerType }: PointerEvent) => pointerType === "mouse" ? REACH.mouse : REACH.finger;
  let press: { startX: number; lastX: number; dragged: boolean } | undefined;

  // uPlot tracks a drag of the mouse itself.
  (plot.hooks.setSelect ??= []).push(({ select: { left, width } }) => {
    if (width === 0) return;
    viewport.show(viewport.from + events(left), viewport.from + events(left + width));
    plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
  });
  over.onpointerdown = ({ clientX, button }) => {
    press = button === 0 ? { startX: clientX, lastX: clientX, dragged: false } : undefined;
  };
  over.onpointermove = (event) => {
    if (event.pointerType === "mouse") viewport.hover(positionOf(event), events(REACH.mouse));
    if (press === undefined) return;
    press.dragged ||= Math.abs(event.clientX - press.startX) > reachOf(event);
    if (press.dragged && event.pointerType !== "mouse") viewport.pan(events(press.lastX - event.clientX));
    press.lastX = event.clientX;
  };
  over.onpointerup = (event) => {
    if (press?.dragged === false) viewport.pick(positionOf(event), events(reachOf(event)));
    press = undefined;
  };
  over.onpointerleave = () => {
    press = undefined;
    viewport.hover(undefined, 0);
  };
  // A plain turn of the wheel is left to scroll the page. A pinch on a touchpad arrives with Ctrl.
  over.addEventListener("wheel", (event) => {
    const { deltaX, deltaY, ctrlKey, shiftKey } = event;
    if (ctrlKey) viewport.zoom(Math.exp(deltaY / WHEEL_PIXELS), positionOf(event));
    else if (shiftKey || Math.abs(deltaX) > Math.abs(deltaY)) viewport.pan(events(deltaX || deltaY));
    else return;
    event.preventDefault();
  }, { passive: false });
}
