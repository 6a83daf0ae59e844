// Starts Swagger UI. Only the browser knows a proxy's prefix, so the server's address is set here.

const spec = await (await fetch("openapi.json")).json();
spec.servers = [{ url: new URL(".", location).href.replace(/\/$/, "") }];
SwaggerUIBundle({
  spec,
  dom_id: "#swagger-ui",
  deepLinking: true,
  validatorUrl: null,
  defaultModelsExpandDepth: 0, // the schemas outnumber the routes, and are slow to draw
});
